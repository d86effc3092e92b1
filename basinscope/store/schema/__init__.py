"""The store's format: the manifest, array specifications and checksums."""
