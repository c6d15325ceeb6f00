"""What the image scripts share."""
