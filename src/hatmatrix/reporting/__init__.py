"""Text, HTML and plots made from tables. They know no model."""
