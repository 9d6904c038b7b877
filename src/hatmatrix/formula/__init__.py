"""The formula parser, expression evaluation and term algebra."""
