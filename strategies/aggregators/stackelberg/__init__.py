"""The meta-Stackelberg defence: a policy, trained in a game, sets each round's defences."""
