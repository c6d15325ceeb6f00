"""What train_asr.py needs beside its loop."""
