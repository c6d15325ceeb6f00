"""What only train_distill.py needs."""
