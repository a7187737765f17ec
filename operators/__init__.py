"""One module per operator, named after it. Each builds a form, and calls a public function with its values."""
