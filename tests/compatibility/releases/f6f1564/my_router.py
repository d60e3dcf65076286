from contextlib import suppress

from ekiden import EkidenError, Router


class LongPromptsAway(Router):
    async def translate_request(self, request, request_id):
        prefill, decode = self.least_busy("prefill"), self.least_busy("decode")
        if len(request.prompt_token_ids) < 500:
            outputs = decode.generate(request)
        else:
            room = await decode.prep_recv(request, end=-1)
            with suppress(EkidenError):  # If the send fails, the decode engine computes the prompt.
                await prefill.remote_send(request, begin=room.prefix_matched_length, end=-1, ticket=room.ticket)
            outputs = decode.start_generate(request, begin=-1)
        async for output in outputs:
            yield output
