"""Training in several processes: starting them, and sharing the model and its gradients among them."""
