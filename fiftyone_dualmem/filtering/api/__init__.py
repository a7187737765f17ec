"""The filter's functions on FiftyOne collections: tag, embed, fit, apply and export."""
