"""Every use of a private Keras attribute. Each has a test, so a Keras release that moves one fails loudly."""

from __future__ import annotations
