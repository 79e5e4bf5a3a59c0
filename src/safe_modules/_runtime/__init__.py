"""Internal. What every part may import: talking between ranks, events and messages, and state about objects."""
