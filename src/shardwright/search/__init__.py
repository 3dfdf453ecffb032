"""Joins the choices into a `Plan`."""
