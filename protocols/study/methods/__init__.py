"""Each method's steps, and what their requests hold."""
