"""What only train_av.py needs."""
