"""Helpers that the tests share: synthetic images and files, and real services to run against."""
