"""Read files into documents, index them by keyword and by vector, and rank what a query finds."""
