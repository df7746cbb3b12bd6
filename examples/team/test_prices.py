import unittest

from shop.prices import total


class Total(unittest.TestCase):
    def test_a_discount_rounds_down(self):
        self.assertEqual(total([199, 100], 10), 269)
