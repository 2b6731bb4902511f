"""Worldreel."""
