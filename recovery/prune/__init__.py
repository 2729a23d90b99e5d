"""Removing old, finished work."""
