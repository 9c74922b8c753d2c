"""Read, chunk and index documents; search them by keyword and by vector; rerank."""
