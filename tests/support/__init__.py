"""Generated models and independent references that the tests share."""
