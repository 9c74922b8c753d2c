"""Read files into documents, keep their versions, and search them."""
