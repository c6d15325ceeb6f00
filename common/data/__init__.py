"""From what the user names to samples, splits and batches. No sample is decoded here."""
