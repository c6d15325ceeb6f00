"""What the scripts need beside their mathematics: models, scores, exports and figures."""
