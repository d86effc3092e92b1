from basinscope.core.docstrings import document_parameters


def test_shared_descriptions_are_inserted_in_signature_order_and_can_be_overridden():
    @document_parameters
    def function(progress, own, *, seed=0):
        """Summary.

        Parameters
        ----------
        seed
            An override,
            on two lines.
        own
            A specific parameter.

        Returns
        -------
        None
        """

    assert function.__doc__ == (
        "Summary.\n\nParameters\n----------\nprogress\n    Show progress on stderr.\nown\n"
        "    A specific parameter.\nseed\n    An override,\n    on two lines.\n\nReturns\n-------\nNone"
    )
