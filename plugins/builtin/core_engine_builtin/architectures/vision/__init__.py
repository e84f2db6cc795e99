"""How each family reads images. All use Pillow's processors, so the pixels do not depend on what else is installed."""
