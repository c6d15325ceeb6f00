"""What only train_contrast.py needs."""
