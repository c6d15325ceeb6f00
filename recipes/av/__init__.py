"""What train_av.py needs beside its mathematics."""
