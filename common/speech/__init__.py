"""What speech recognition needs beside its loop: corpora, length buckets, models and scores."""
