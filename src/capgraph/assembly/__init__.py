"""Which tools may the model see?"""
