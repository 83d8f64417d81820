"""Image files and JPEG tiles, to and from pixels."""
