"""Leukocyte segmentation in blood smears, by extreme learning machines that classify pixels."""
