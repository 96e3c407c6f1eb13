"""FedAvg on an MLP, laid out as a Flower app for PyTorch usually is."""
