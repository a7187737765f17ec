"""The UN-DETR network, its loss, its training and its pretraining."""
