"""Many tasks under one budget, on this machine or on a Dask cluster."""
