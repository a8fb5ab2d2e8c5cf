"""What guesses the next tokens: a DFlash draft, a small model, or the text itself."""
