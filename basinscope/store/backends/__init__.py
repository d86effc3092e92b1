"""Storage backends (directory, zip, HTTP, S3) and containers (Zarr, HDF5)."""
