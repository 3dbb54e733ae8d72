"""Small parts that every layer shares. Importing the folder itself does not import torch."""
