from .lsgd_pfl import PrivateParameters


class FedPer(PrivateParameters):
    """A shared body and a personal head for each client, trained together.

        (w_i, h_i) descend f_i(w_i, h_i),   Δ = the mean of (w_i − w),   h_i stays with client i

    Arivazhagan, Aggarwal, Singh and Choudhary 2019, "Federated Learning with Personalization
    Layers".
    """
