"""Turn the result of a comparison into text, images and an HTML page. Nothing is judged here."""
