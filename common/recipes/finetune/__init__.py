"""What only train_finetune.py needs."""
