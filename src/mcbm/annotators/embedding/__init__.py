"""The annotator that chooses phrases with an image-text model, such as SigLIP."""
