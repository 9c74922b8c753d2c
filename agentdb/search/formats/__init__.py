"""One module for each kind of file. Each gives the text that a person sees on the page."""
