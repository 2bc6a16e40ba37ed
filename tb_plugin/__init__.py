"""The TensorBoard side of keras-gd7. It never imports Keras, TensorFlow or `keras_gd7`."""
