"""Find pieces of text by keyword and by vector, and rank them."""
