"""The sparse autoencoder, its tuning and metrics, pruning and saliency."""
