"""What a model and a deployment are. Nothing here imports torch."""
