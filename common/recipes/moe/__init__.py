"""What only train_moe.py needs."""
