"""What one script alone needs. A recipe imports from the layers below, never from another recipe."""
