"""Image models from timm and transformers, behind one shape of features."""
