"""Networks in Keras. Only this package imports TensorFlow."""
