"""One module per panel. Each renders the result of a public function."""
