"""Which releases of each library work with our plugins."""
