"""What runs in the hospital. The only package that touches patient rows."""
