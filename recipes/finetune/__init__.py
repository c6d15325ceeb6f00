"""What train_finetune.py needs beside its mathematics."""
